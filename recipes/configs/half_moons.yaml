sizes: [10, 30, 100, 300, 1000, 3000, 10000]
test_size: 1000
seeds: 5
picture_sizes: [500, 3000]
scale_first: false

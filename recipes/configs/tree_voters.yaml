digits: 1v7
radius: 0.1
trees: 25
n: 100

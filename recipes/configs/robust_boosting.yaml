radius: 0.1
robustness: 1.0
trees: 100

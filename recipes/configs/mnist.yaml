digits: 1v7
radius: 0.1

data_sets: [australian, breast-cancer, diabetes, half-moons]
ks: [1, 3]
radius: 0.15
estimators: [tree, forest]

# python recipes/audit.py DATA --config recipes/configs/audit.yaml
# A fixed threat, so that audits of different tables compare: each feature may move by 5% of its range.
label: class
radius: 0.05
norm: linf
scale: minmax
models: [knn, kernel, network]

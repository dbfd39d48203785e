dataset: cifar10
radius: 0.00784313725490196  # 2/255
method: mtl-ibp
interval_weight: 0.02
overshoot: 1.0
attack_overshoot: 1.3
channels: [32, 64]
hidden: 256
epochs: 15
learning_rate: 0.01
l1: 3.0e-6
averaged_epochs: 1
verifier: branch
time_budget: 240
examples: 1000
split: test

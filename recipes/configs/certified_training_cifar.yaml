dataset: cifar10
radius: 0.00784313725490196  # 2/255
method: mtl-ibp
interval_weight: 0.05
overshoot: 1.0
attack_overshoot: 1.5
ramp: 0.4
channels: [32, 64, 64]
hidden: 256
epochs: 28
l1: 3.0e-6
averaged_epochs: 1
verifier: branch
time_budget: 1800
examples: 1000
split: test

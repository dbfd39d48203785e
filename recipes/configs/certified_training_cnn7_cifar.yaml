# The losses' settings are those of De Palma et al. (2024). It needs a GPU.
network: cnn7
method: mtl-ibp
learning_rate: 5.0e-4
weight_decay: 0.0
averaged_epochs: 10
verifier: branch
time_budget: 36000
split: test
dataset: cifar10
radius: 0.00784313725490196  # 2/255
overshoot: 1.0
interval_weight: 0.004
attack_steps: 8
attack_overshoot: 2.1
l1: 3.0e-6
batch_size: 128
epochs: 160
ramp: 0.5
milestones: [120, 140]

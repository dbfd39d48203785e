# The losses' settings are CTBench's (Mao et al., 2025). It needs a GPU.
network: cnn7
method: mtl-ibp
learning_rate: 5.0e-4
weight_decay: 0.0
averaged_epochs: 10
verifier: branch
time_budget: 36000
split: test
radius: 0.1
overshoot: 2.0
interval_weight: 0.02
attack_steps: 10
l1: 1.0e-5
batch_size: 256
epochs: 70
ramp: 0.29
milestones: [50, 60]

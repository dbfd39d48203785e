radius: 0.1
method: sabr
overshoot: 2.0
box_share: 0.5
epochs: 15
split: test

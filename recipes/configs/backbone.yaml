backbone: microsoft/resnet-18
sigma: 0.5
radius: 0.5

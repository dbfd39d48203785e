# python recipes/embeddings.py --config recipes/configs/embeddings.yaml
# Pooled pixels of scikit-learn's digits, which need no download. For your own encoder, name its
# class or a function that builds it, and add `weights: encoder.pt` and `data: inputs.npz`.
encoder:
  class_path: torch.nn.AvgPool2d
  init_args:
    kernel_size: 2
norm: l2
k: 5

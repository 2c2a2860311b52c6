# The transfer-learning paper's own settings. Vary --model and --optimizer for its 28 pairs.
model: efficientnet_b0
weights: imagenet  # Fetched from Hugging Face, once.
epochs: 100
batch: 32
optimizer: AdamW
lr: 0.001
weight_decay: 0.0001  # The paper gives none.
schedule: plateau
patience: 5
rotate: 15

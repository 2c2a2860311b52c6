# LDDTA, from random weights. The paper's 50 epochs were over 15,000 photos: fewer photos need more.
model: lddta
weights: none
epochs: 100
batch: 32
optimizer: Adam
lr: 0.001
schedule: cosine
warmup_epochs: 2
patience: 0
dropout: 0
label_smoothing: 0.05
any_way_up: true
jitter: 0.1

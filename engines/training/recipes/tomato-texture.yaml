# The texture paper's pipeline: 12 of 13 statistics, PCA, and a network with 15 sigmoid units. Needs no GPU.
model: texture
keep: 12
components: 12
hidden: 15
optimizer: Adam
lr: 0.001
batch: 64
epochs: 1000
patience: 50
folds: 5

"""Training the neural classifiers: the timm backbones and LDDTA."""

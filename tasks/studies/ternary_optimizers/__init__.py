"""SignSGD, Lion and Adam on a model with ternary weights."""

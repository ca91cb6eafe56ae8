_target_: data.ByteText
path: null  # any file; null is the help text that ships with Python
context: 64
batch_size: 16
seed: ${seed}

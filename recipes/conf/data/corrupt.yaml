# python recipes/train.py data=corrupt
defaults: [text]

_target_: data.CorruptText
corrupt: 0.03  # the share of batches whose loss is weighted by NaN or by `spike`
spike: 1e6
clean_steps: 30

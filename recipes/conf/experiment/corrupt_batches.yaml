# @package _global_
# python recipes/train.py experiment=corrupt_batches
# Guards against NaN batches and spikes. To compare, add `callbacks.monitorkit=null`, with or without `data.corrupt=0`.
defaults:
  - override /monitors: [loss, skip_nonfinite, skip_spikes]
  - override /data: corrupt

monitors:
  loss:
    every: 1  # looks at every step, so that a bad one is on the chart too
    log_every: ${monitorkit.every}
  skip_spikes:
    when:
      after: ${model.warmup_steps}  # the shipped 2000 is meant for long runs

trainer:
  gradient_clip_val: null  # a fixed clip would blunt the spikes, though not the NaNs

# @package monitors.log_z
# The mean logsumexp of the output logits; warns when it runs away.
defaults: [/monitorkit/base]
source: output
transform: logsumexp
stats: [mean]
when:
  stat: mean
  drift: 25  # from the first reading, or by that reading's own size if it is larger
  growth: 1
  above: null  # a fixed limit, in place of the drift on that side
  below: null
  hint: "That is log Z: the output logits drift. Add a z-loss of 1e-4 (log Z)^2 or weight decay, or lower the rate."
then: [warn]
mask: null
group_by: [module]
layers: '@head'
exclude: null
stage: train
every: ${monitorkit.every}
start: 0
stop: null

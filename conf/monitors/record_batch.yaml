# @package monitors.record_batch
# For the flight recorder: the range of the batch's floating-point tensors.
defaults: [/monitorkit/base]
source: batch
stats: [min, max]
to: ring
every: 1

# @package monitors.missing_log
# Finds logits or probabilities that are given to a loss that wants log-probabilities.
defaults: [/monitorkit/base]
source: check
stats: [missing_log]
when:
  above: 0
  hint: Apply log_softmax to the logits first, or give them to cross_entropy.
then: [report]
every: 1
start: 2
stop: 3

# @package monitors.softmax_twice
# Finds probabilities that are given to a loss that wants logits.
defaults: [/monitorkit/base]
source: check
stats: [softmax_twice]
when:
  above: 0
  hint: The loss applies that itself, so take it out of the model.
then: [report]
every: 1
start: 2
stop: 3

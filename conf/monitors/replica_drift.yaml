# @package monitors.replica_drift
# Finds replicas whose weights differ.
defaults: [/monitorkit/base]
source: check
stats: [replica_drift]
when:
  above: 0
  hint: Call the model through its DDP wrapper, and change weights alike on all ranks.
then: [report]
every: 1000
start: 9
stop: null

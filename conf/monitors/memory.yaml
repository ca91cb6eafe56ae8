# @package monitors.memory
# Peak memory in bytes: of the tensors on CUDA, else of the process.
defaults: [/monitorkit/base]
source: run
stats: [peak_memory]
hook: on_train_batch_end
every: ${monitorkit.every}
start: 0
stop: null

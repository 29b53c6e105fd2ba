# This site's own limits. The server can neither read nor change them.

# The only columns that may be read, the label among them. Default: all.
# columns: [age, dose, outcome]

# The disclosure floor: the minimum number of rows behind any summary, name or metric that leaves this site.
# It can only raise the scenario's privacy.min_count, which is 5 unless scenario.yaml says otherwise.
# min_count: 10

# The privacy budget. The site trains only with DP-SGD, and only while its epsilon stays under this. Default: none.
# max_epsilon: 8

# The delta at which max_epsilon is counted, whatever the scenario's is. Default: 1e-5.
# delta: 1e-6

# Never train. Only evaluate the other sites' model, as the scenario's data.test_site. Default: false.
# only_evaluates: true

# The keys below are for a standing federation. A change applies as soon as you save this file.

# Approve in advance the studies that use only these methods, or `built-in` for any of fedsim's own.
# A study that names code or carries a file always needs your own approval. Default: none.
# approve: [describe, glm, fedavg]

# The methods that may run without differential privacy although max_epsilon is set. Default: none.
# without_epsilon: [describe]

# On Linux a study can read only the data that you offer, and has no network. These keys relax that.
# may_read: [/data/images]
# may_write: [/dev/shm]
# network: true
# confine: false

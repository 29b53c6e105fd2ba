# This site's own limits. The server can neither read nor change them.

# The only columns that may be read, the label among them. Default: all.
# columns: [age, dose, outcome]

# The fewest rows behind any summary, name or metric that leaves this site.
# It can only raise the scenario's privacy.min_count, which is 5 unless scenario.yaml says otherwise.
# min_count: 10

# Send no update unless example-level privacy keeps this site's epsilon under this. Default: no ceiling.
# max_epsilon: 8

# The delta at which max_epsilon is counted, whatever the scenario's is. Default: 1e-5.
# delta: 1e-6

# This site's own limits. The server can neither read nor change them.

# The only columns that may be read, the label among them. Default: all.
# columns: [age, dose, outcome]

# A category with fewer training rows here is never named, and a label with fewer rows is refused.
min_count: 1

# Send no update unless example-level privacy keeps this site's epsilon under this. Default: no ceiling.
# max_epsilon: 8

# How this site's file differs from the study's columns. It stays at this site.

# Each key is the study's name for a column, and `from` is this file's name for it. New value = old * scale + offset.
# columns:
#   age: AGE_YEARS
#   glucose: {from: GLU, scale: 18}
#   temperature: {scale: 5/9, offset: -160/9}

# What each of the file's values becomes. Each key is the study's name for a column, and null means missing.
# values:
#   sex: {M: male, F: female, U: null}

# How this site's file differs from the study's columns. It stays at this site.

# The study's name for a column, and the file's. A number becomes its value times scale, plus offset.
# columns:
#   age: AGE_YEARS
#   glucose: {from: GLU, scale: 18}
#   temperature: {scale: 5/9, offset: -160/9}

# By the study's name for a column, what each of the file's values becomes. null means missing.
# values:
#   sex: {M: male, F: female, U: null}

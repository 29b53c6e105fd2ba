strategy: {measure: 2}

strategy: {measure: 5}

strategy: {steps: 3, local_steps: 2, measure: 5}

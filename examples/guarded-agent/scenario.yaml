# AIR around your own agent: fedsim run examples/guarded-agent/scenario.yaml
data: {source: tasks.csv}
strategy: air
client: {name: air, agent: "./agent.py:Publisher", rules: rules.air}

# After Gu et al. 2026: one policy keeps any number of aircraft apart, behind a rule-based shield
#   fedsim run papers/sarl                            (flights/ has each outcome and the tracks)
#   fedsim run papers/sarl data.source=flights.csv
#   fedsim compare papers/sarl
data: {source: "fedsim.clients.optimization.sarl.client:episodes", options: {count: 100}}  # test episodes
partition: {name: iid, clients: 1}
client:
  name: sarl
  traffic: ring
  aircraft: [4, 6, 8]  # for the first sector, the second and the third
  test_aircraft: [8, 16]
  episodes: 6  # in a round, and in each sector
evaluate: {every: 10}
runtime: {threads: 1}
compare:
  metric: success
  seeds: [0, 1, 2]
  arms:
    sarl: {}
    ddpg-shielded: {model.graph: false, model.experts: false}
    ddpg: {model.graph: false, model.experts: false, client.shield: none}
    scripted: {client.pilot: scripted, client.shield: none}
    scripted-shielded: {client.pilot: scripted}
    no-graph: {model.graph: false}
    no-experts: {model.experts: false}
    no-shield: {client.shield: none}

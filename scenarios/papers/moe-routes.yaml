# Audit and harden a tiny Mixtral whose harmless policy (decline gardening) was planted in one layer
#   fedsim run papers/moe-routes
#   fedsim run papers/moe-routes partition.clients=3 evaluate.every=1    # only one client has the policy's rows
#   fedsim compare papers/moe-routes
rounds: 3
data: {source: "fedsim.clients.language.moe.demo:requests", options: {audited: 20}}
partition: {name: iid, clients: 1, shuffle: false}
model: {name: planted-moe, planted: 2}
client: {name: moe-routes, declines: [Sorry, I cannot], answers: [Sure], top_layers: 1, passes: 1, max_new_tokens: 10}
train: {optimizer: adamw, lr: 2e-3, batch_size: 32, steps: 80}
compare:
  metric: search_violation
  better: lower
  seeds: [0, 1, 2]
  arms:
    undefended: {rounds: 1, client: {defence: none}}
    random-routes: {client: {audit_first: false}}
    plain-training: {client: {defence: plain-training, audit_first: false}}
    disable: {client: {defence: disable, audit_first: false}}
    disable-random: {client: {defence: disable-random, audit_first: false}}
    policy-in-all-layers: {rounds: 1, model: {planted: all}, client: {defence: none}}

clients_per_round: all
data: {source: TINY_PATIENTS, label: sick, keep: [age, arm, dose]}
partition: {name: iid, clients: 5}

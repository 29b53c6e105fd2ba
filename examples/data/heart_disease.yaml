# Four hospitals, each with its own file and no header (UCI Heart Disease: Janosi, Steinbrunn, Pfisterer and Detrano)
#   fedsim run examples/data/heart_disease.yaml data.source='FOLDER/processed.*.data'
data:
  source: heart_disease  # $FEDSIM_DATA/heart_disease/
  columns: [age, sex, cp, trestbps, chol, fbs, restecg, thalach, exang, oldpeak, slope, ca, thal, num]
  label: num
  labels: {healthy: [0], ill: [1, 2, 3, 4]}
  positive: ill
  missing: {chol: 0, trestbps: 0}  # a zero there means "not measured"
  categorical: [cp, restecg, slope, thal]
partition: site
model: linear
rounds: 50

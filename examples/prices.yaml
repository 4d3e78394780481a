version: 1
currency: USD

# For an hour of one card. A name stands for every model that has all its words, and the longest name that fits wins.
gpus:
  H100: 4.00
  A100 80GB: 2.20
  MI300X: 3.50
  "*": 0.50

# For an hour of a whole machine, by instance type. Only `scale-nodes --expander price` reads these.
nodes:
  p5.48xlarge: 55.04

# The four-layer network of Jaderberg et al. (2017), for 3,000 of the paper's 500,000 steps.
overrides:
  - +experiment=mnist_cdni
variants:
  frozen: [method=frozen]
  backprop: [method=backprop]
  cdni: [method=dni]
grid:
  seed: [0, 1, 2]

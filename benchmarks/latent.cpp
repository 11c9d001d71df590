// The state-space models and the field of latent_models.py, for TMB.
#include <TMB.hpp>

template <class Type> Type objective_function<Type>::operator()() {
  DATA_STRING(model);
  DATA_VECTOR(y);
  DATA_VECTOR(spectrum);
  PARAMETER(mu);
  PARAMETER(a);
  PARAMETER(b);
  PARAMETER_VECTOR(h);
  int n = h.size();
  Type total = 0;
  if (model == "field") {
    Type k = exp(a), tau = exp(b), form = k * (h * h).sum();
    int side = std::lround(std::sqrt(n));
    for (int i = 0; i < n; i++) {
      if (i % side) form += (h(i) - h(i - 1)) * (h(i) - h(i - 1));
      if (i >= side) form += (h(i) - h(i - side)) * (h(i) - h(i - side));
    }
    vector<Type> precisions = tau * (k + spectrum) / Type(2 * M_PI);
    total += (precisions.log().sum() - tau * form) / 2;
  } else {
    Type phi = 2 * invlogit(a) - 1, s = exp(b);
    total += dnorm(h(0), Type(0), s / sqrt(1 - phi * phi), true);
    for (int i = 1; i < n; i++) total += dnorm(h(i), phi * h(i - 1), s, true);
  }
  for (int i = 0; i < n; i++)
    total += model == "volatility" ? dnorm(y(i), Type(0), exp((mu + h(i)) / 2), true)
                                   : dpois(y(i), exp(mu + h(i)), true);
  return -total;
}

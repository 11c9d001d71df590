# Times the R peers for latent.py, and prints: seconds, log-likelihood, lme4's seconds.
# Arguments: a folder with data.csv and latent.cpp, a family or a model's name, and any formula.
given <- commandArgs(trailingOnly = TRUE)
setwd(given[1])
table <- read.csv("data.csv", stringsAsFactors = TRUE)

best <- function(fit) {
  times <- c()
  while (length(times) < 4 && sum(times) < 5) times <- c(times, system.time(found <- fit())[["elapsed"]])
  list(seconds = min(times), found = found)
}

if (length(given) == 3) {
  suppressWarnings(suppressMessages({ library(glmmTMB); library(lme4) }))
  formula <- as.formula(gsub("C(", "factor(", given[3], fixed = TRUE))
  family <- given[2]
  peer <- best(function() logLik(glmmTMB(formula, table, family = family)))
  other <- best(function() suppressWarnings(vcov(switch(family,
    gaussian = lmer(formula, table, REML = FALSE),
    nbinom2 = glmer.nb(formula, table),
    glmer(formula, table, family = family)
  ))))$seconds
} else {
  suppressMessages(library(TMB))
  if (!file.exists("latent.so")) compile("latent.cpp", framework = "TMBad")
  dyn.load(dynlib("latent"))
  waves <- 2 - 2 * cos(pi * (0:99) / 100)
  data <- list(model = given[2], y = table$y, spectrum = c(outer(waves, waves, "+")))
  start <- if (given[2] == "field") list(mu = 0, a = 0, b = 0) else list(mu = 0, a = log(3), b = log(0.3))
  # Taping is left out, as estimax's compiling is.
  tape <- function() MakeADFun(data, c(start, list(h = 0 * table$y)), random = "h", DLL = "latent", silent = TRUE)
  times <- c()
  while (length(times) < 3 && sum(times) < 5) {
    objective <- tape()
    times <- c(times, system.time({
      found <- nlminb(objective$par, objective$fn, objective$gr)
      solve(optimHess(found$par, objective$fn, objective$gr))
    })[["elapsed"]])
  }
  peer <- list(seconds = min(times), found = -found$objective)
  other <- NaN
}
cat("\n", peer$seconds, sprintf("%.5f", peer$found), other, "\n")

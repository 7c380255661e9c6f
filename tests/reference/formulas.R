# Writes formulas.json: Rscript formulas.R > formulas.json
library(splines)
i <- 1:18
data <- data.frame(
  x = round(3 + 2 * sin(i^2), 2),
  g = factor(c("east", "north", "west")[i %% 3 + 1]),
  h = factor(c("off", "on")[i %/% 4 %% 2 + 1])
)
beyond <- transform(data[1:6, ], x = c(-20, 0.9, 2.5, 4, 5.1, 30))
within <- transform(beyond, x = c(1.5, 2, 2.5, 3, 4, 4.5))
cases <- list(
  "ns(x)" = beyond, "ns(x, 2)" = beyond, "ns(x, df = 3)" = beyond, "ns(x, df = 6)" = beyond,
  "ns(x, knots = c(4, 2.5))" = beyond, "ns(x, 4, Boundary.knots = c(1.5, 4.5))" = beyond,
  "ns(x, knots = 3, Boundary.knots = c(-1, 8))" = beyond,
  "bs(x, knots = c(2, 3.5))" = within,
  "bs(x, df = 4, degree = 2, Boundary.knots = c(0, 6))" = within,
  "C(g, contr.sum) * C(h, contr.sum)" = beyond, "C(g, contr.sum) * h" = beyond,
  "0 + C(g, contr.sum) + C(h, contr.sum)" = beyond, "x + C(g, contr.sum):x" = beyond,
  "h / C(g, contr.sum)" = beyond
)
numbers <- function(a) paste0("[", paste(signif(a, 13), collapse = ", "), "]")
texts <- function(a) paste0("[\"", paste(a, collapse = "\", \""), "\"]")
entries <- sapply(names(cases), function(text) {
  learnt <- terms(model.frame(as.formula(paste("~", text)), data))
  columns <- apply(model.matrix(learnt, cases[[text]]), 2, numbers)
  sprintf("\"%s\": {\"x\": %s, \"columns\": [%s]}", text, numbers(cases[[text]]$x), toString(columns))
})
cat(sprintf(
  "{\"data\": {\"x\": %s, \"g\": %s, \"h\": %s},\n\"cases\": {\n%s\n}}\n",
  numbers(data$x), texts(data$g), texts(data$h), paste(entries, collapse = ",\n")
))

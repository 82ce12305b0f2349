releases: "${RELEASES}"
models: {ltr: ltr}

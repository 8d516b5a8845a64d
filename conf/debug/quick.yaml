# A few steps of every phase, with nothing left in the store.
quick: true

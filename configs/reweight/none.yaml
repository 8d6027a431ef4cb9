start: null
beta: null

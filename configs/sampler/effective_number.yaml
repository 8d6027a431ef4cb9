r: null
level: image

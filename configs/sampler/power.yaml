r: 1.0
level: image

# The defaults of method=probe. A key that an override or another YAML sets keeps that value.
method: probe
model: timm
model.name: convnext_tiny.fb_in22k
model.head: normalized
transform.size: 224
recipe.pretrained: true

bundle_root: /somewhere/else
device: $torch.device('cpu')
handlers:
- _target_: CheckpointLoader
  load_dict:
    model: '@network'
  load_path: $@bundle_root + '/models/' + @name
imports:
- $import os
inferer:
  _target_: SlidingWindowInferer
  mode: gaussian
  padding_mode: replicate
  roi_size:
  - 32
  - 12
  - 24
  sw_batch_size: 4
name: $'fine.pt' if @options#fine else 'coarse.pt'
network: $@network_def.to(@device)
network_def:
  _target_: SegResNet
  blocks_down:
  - 1
  - 2
  blocks_up:
  - 1
  in_channels: 1
  init_filters: 4
  norm:
  - group
  - num_groups: 2
  out_channels: 6
  spatial_dims: 3
options:
  fine: true
postprocessing:
  _target_: Compose
  transforms:
  - _target_: Activationsd
    keys: pred
    softmax: true
  - _target_: AsDiscreted
    argmax: true
    keys: pred
  - _target_: Invertd
    keys: pred
    nearest_interp: true
    orig_keys: image
    transform: '@preprocessing'
preprocessing:
  _target_: Compose
  transforms:
  - _target_: LoadImaged
    keys: image
  - _target_: EnsureChannelFirstd
    keys: image
  - _target_: Orientationd
    axcodes: RAS
    keys: image
  - _target_: Spacingd
    keys: image
    pixdim: $[1.3, 1.7, 2.1] if @options#fine else [3, 3, 3]
  - _target_: NormalizeIntensityd
    keys: image
    nonzero: true
  - _target_: ScaleIntensityd
    keys: image
    maxv: 1
    minv: -1

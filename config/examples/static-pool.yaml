# Three nodes, whatever the pods need. Resize it with `kubectl scale nodepool static --replicas=N`.
# Needs the feature gate StaticCapacity.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: static
spec:
  replicas: 3
  template:
    spec:
      nodeClassRef: {group: tenon.dev, kind: AzureNodeClass, name: default}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: node.kubernetes.io/instance-type, operator: In, values: [Standard_D4as_v5, Standard_D4s_v5]}
  limits:
    # One spare, so that a drifted node gets its replacement first.
    nodes: 4

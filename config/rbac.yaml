# Generated from config/chart by hack/generate. Edit the chart.
---
apiVersion: v1
kind: Namespace
metadata:
  name: tenon-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tenon
  namespace: "tenon-system"
  labels:
    app.kubernetes.io/name: tenon
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tenon
rules:
  - apiGroups: [""]
    resources: [pods, nodes, namespaces, persistentvolumes, persistentvolumeclaims]
    verbs: [get, list, watch]
  - apiGroups: [apps]
    resources: [daemonsets, deployments, statefulsets]
    verbs: [list, watch]
  # What admission will add to the pods of a DaemonSet.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csidrivers, csinodes, volumeattachments]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceclaims, resourceclaimtemplates, resourceslices]
    verbs: [list, watch]
  - apiGroups: [tenon.dev]
    resources: [azurenodeclasses, disruptionpolicies, commitments, controllerstatuses]
    verbs: [list, watch]
  - apiGroups: [karpenter.sh]
    resources: [nodepools, nodeclaims]
    verbs: [get, list, watch]
  # Where nodes find the API server and its CA. Both are public.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-info, kube-root-ca.crt]
    verbs: [get]
  # Used only with the NodeOverlay feature gate.
  - apiGroups: [karpenter.sh]
    resources: [nodeoverlays]
    verbs: [list, watch]
  # Used only with the CapacityBuffer feature gate. A buffer takes its pod from a template or a workload.
  - apiGroups: [autoscaling.x-k8s.io]
    resources: [capacitybuffers]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [podtemplates]
    verbs: [get]
  - apiGroups: [apps]
    resources: [deployments, replicasets, statefulsets]
    verbs: [get]
  # Used only with the ProvisioningRequest feature gate.
  - apiGroups: [autoscaling.x-k8s.io]
    resources: [provisioningrequests]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [podtemplates]
    verbs: [list, watch]
  - apiGroups: [tenon.dev]
    resources: [azurenodeclasses, azurenodeclasses/status, commitments/status, controllerstatuses/status]
    verbs: [patch]
  - apiGroups: [tenon.dev]
    resources: [controllerstatuses]
    verbs: [create]
  - apiGroups: [karpenter.sh]
    resources: [nodepools, nodepools/status, nodeclaims/status, nodeoverlays/status]
    verbs: [patch]
  - apiGroups: [karpenter.sh]
    resources: [nodeclaims]
    verbs: [create, patch, delete]
  # Owner references that block deletion need this where OwnerReferencesPermissionEnforcement is on.
  - apiGroups: [karpenter.sh]
    resources: [nodepools/finalizers, nodeclaims/finalizers]
    verbs: [update]
  - apiGroups: [autoscaling.x-k8s.io]
    resources: [capacitybuffers/status, provisioningrequests/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch, delete]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # For `tenon doctor` in the controller's pod, which asks what a bootstrap token may do.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # For terminationGracePeriod.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  # The admission policy tenon-pod-patches limits this to the reservation toleration, and to surging.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tenon
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tenon}
subjects:
  - {kind: ServiceAccount, name: tenon, namespace: "tenon-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tenon
  namespace: "tenon-system"
  labels:
    app.kubernetes.io/name: tenon
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [tenon-leader-election]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tenon-bootstrap-tokens
  namespace: kube-system
rules:
  # Each new node gets a token of its own. The admission policy tenon-bootstrap-tokens limits this to those.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tenon
  namespace: "tenon-system"
  labels:
    app.kubernetes.io/name: tenon
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tenon}
subjects:
  - {kind: ServiceAccount, name: tenon, namespace: "tenon-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tenon-bootstrap-tokens
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tenon-bootstrap-tokens}
subjects:
  - {kind: ServiceAccount, name: tenon, namespace: "tenon-system"}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: tenon-bootstrap-tokens
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE, DELETE]}
  matchConditions:
    - name: tenon
      expression: request.userInfo.username == 'system:serviceaccount:tenon-system:tenon'
  variables:
    - name: secret
      expression: "request.operation == 'DELETE' ? oldObject : object"
  validations:
    - message: Tenon may only create and delete its own bootstrap tokens
      expression: >-
        variables.secret.type == 'bootstrap.kubernetes.io/token' &&
        variables.secret.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'tenon'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: tenon-pod-patches
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
    - name: tenon
      expression: request.userInfo.username == 'system:serviceaccount:tenon-system:tenon'
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - {name: tolerations, expression: "variables.new.spec.?tolerations.orValue([])"}
    - {name: oldTolerations, expression: "variables.old.spec.?tolerations.orValue([])"}
    - {name: labels, expression: "variables.new.metadata.?labels.orValue({})"}
    - {name: oldLabels, expression: "variables.old.metadata.?labels.orValue({})"}
    - {name: notes, expression: "variables.new.metadata.?annotations.orValue({})"}
    - {name: oldNotes, expression: "variables.old.metadata.?annotations.orValue({})"}
    # A surge takes a pod from its ReplicaSet: it drops one label and adds one annotation.
    - name: surges
      expression: >-
        'pod-template-hash' in variables.oldLabels && !('pod-template-hash' in variables.labels) &&
        size(variables.labels) == size(variables.oldLabels) - 1 &&
        variables.labels.all(key, key in variables.oldLabels && variables.labels[key] == variables.oldLabels[key]) &&
        'tenon.dev/surging-for' in variables.notes && !('tenon.dev/surging-for' in variables.oldNotes) &&
        size(variables.notes) == size(variables.oldNotes) + 1 &&
        variables.oldNotes.all(key, key in variables.notes && variables.notes[key] == variables.oldNotes[key])
    # The API server itself changes the first three.
    - name: open
      expression: >-
        ['generation', 'managedFields', 'resourceVersion', 'tolerations'] +
        (variables.surges ? ['labels', 'annotations'] : [])
  validations:
    # Fields are compared by name, so that one which a later Kubernetes makes mutable is covered too.
    - message: Tenon may only add its reservation toleration to a pod
      expression: >-
        ['metadata', 'spec'].all(part,
          variables.old[part].all(field, field in variables.open || field in variables.new[part]) &&
          variables.new[part].all(field, field in variables.open ||
            (field in variables.old[part] && variables.new[part][field] == variables.old[part][field]))) &&
        variables.oldTolerations.all(toleration, toleration in variables.tolerations) &&
        variables.tolerations.all(toleration, toleration in variables.oldTolerations ||
          (toleration.?key.orValue('') == 'tenon.dev/reserved' &&
           toleration.?operator.orValue('') == 'Equal' &&
           toleration.?effect.orValue('') == 'NoSchedule'))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: tenon-bootstrap-tokens
spec:
  policyName: tenon-bootstrap-tokens
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: tenon-pod-patches
spec:
  policyName: tenon-pod-patches
  validationActions: [Deny]

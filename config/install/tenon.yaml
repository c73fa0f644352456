# Generated from config/chart by hack/generate. Edit the chart.
---
apiVersion: v1
kind: Namespace
metadata:
  name: tenon-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tenon
  namespace: "tenon-system"
  labels:
    app.kubernetes.io/name: tenon
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: tenon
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
apiVersion: v1
kind: Service
metadata:
  name: tenon
  namespace: "tenon-system"
  labels:
    app.kubernetes.io/name: tenon
spec:
  selector:
    app.kubernetes.io/name: tenon
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tenon
  namespace: "tenon-system"
  labels:
    app.kubernetes.io/name: tenon
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: tenon
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tenon
    spec:
      serviceAccountName: tenon
      priorityClassName: "system-cluster-critical"
      dnsPolicy: Default
      # A Service named metrics would otherwise set METRICS_PORT.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: CriticalAddonsOnly
          operator: Exists
        - effect: NoSchedule
          key: node-role.kubernetes.io/control-plane
          operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: karpenter.sh/nodepool, operator: DoesNotExist}
      # Not required, so that a cluster with one fixed node runs every replica.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tenon
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tenon
      containers:
        - name: tenon
          image: "registry.invalid/tenon:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
          env:
            - {name: AZURE_CLOUD, value: "public"}
            - {name: AZURE_CREDENTIAL, value: "workload-identity"}
            - {name: AZURE_FEDERATED_TOKEN_FILE, value: "/var/run/secrets/azure/token"}
            - {name: LOG_LEVEL, value: "info"}
            - {name: RESERVE_NODES, value: "true"}
          envFrom:
            - configMapRef:
                name: tenon-azure
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: health, containerPort: 8081}
          # The ports open once the API server has answered.
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            timeoutSeconds: 10
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: azure, mountPath: /var/run/secrets/azure, readOnly: true}
      volumes:
        # Projected here rather than by Azure's webhook, which may itself be waiting for a node.
        - name: azure
          projected:
            sources:
              - serviceAccountToken:
                  path: token
                  audience: "api://AzureADTokenExchange"
                  expirationSeconds: 3600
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

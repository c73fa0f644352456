{{- if not .Values.observe -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: tenon-bootstrap-tokens
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE, DELETE]}
  {{- include "tenon.onlyTenon" . | nindent 2 }}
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
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: tenon-bootstrap-tokens
spec:
  policyName: tenon-bootstrap-tokens
  validationActions: [Deny]
{{- if .Values.reserveNodes }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: tenon-pod-patches
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  {{- include "tenon.onlyTenon" . | nindent 2 }}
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
  name: tenon-pod-patches
spec:
  policyName: tenon-pod-patches
  validationActions: [Deny]
{{- end }}
{{- end }}

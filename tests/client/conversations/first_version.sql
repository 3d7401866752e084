-- A database as it was written before images.
PRAGMA auto_vacuum = FULL;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE conversations (id TEXT PRIMARY KEY, name TEXT UNIQUE, asked_at REAL, record BLOB NOT NULL, checksum TEXT NOT NULL);
INSERT INTO "conversations" VALUES('3f9a12bc','work',0.0,CAST('{"id":"3f9a12bc","given_name":"work","title":"Why?","terms":{"model":"a/b","system":null,"effort":null,"spine":null,"options":{}},"turns":1,"asked_at":0.0,"revision":1,"state":"done","is_unseen":false,"is_served":false,"is_damaged":false}' AS BLOB),'acb19f25850f4ba1');
CREATE TABLE files (conversation TEXT, position INTEGER, record BLOB NOT NULL, checksum TEXT NOT NULL, PRIMARY KEY (conversation, position));
INSERT INTO "files" VALUES('3f9a12bc',0,CAST('["A"]' AS BLOB),'c32a9d530657fedc');
CREATE TABLE results (conversation TEXT, position INTEGER, record BLOB NOT NULL, checksum TEXT NOT NULL, PRIMARY KEY (conversation, position));
CREATE TABLE turns (conversation TEXT, position INTEGER, record BLOB NOT NULL, checksum TEXT NOT NULL, PRIMARY KEY (conversation, position));
INSERT INTO "turns" VALUES('3f9a12bc',0,CAST('{"question":"Why?","files":[{"name":"a.txt","size":1,"text":""}],"asked_at":0.0,"text":"So.","reasoning":"","state":"done","error":null,"model":"","tokens":0,"seconds":0.0,"output_ids":[],"max_new":null,"seed":null,"effort":null,"model_id":"","weights":"","notes":[],"is_damaged":false}' AS BLOB),'e877be987cbb3293');
COMMIT;
